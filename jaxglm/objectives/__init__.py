"""A family, a design and a penalty, as a function of the coefficients."""
