"""`python -m jaxglm`."""

from jaxglm.cli import main

if __name__ == "__main__":
    main()
