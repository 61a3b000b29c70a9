"""`python -m jaxglm`."""

from jaxglm.cli import program

if __name__ == "__main__":
    program()
