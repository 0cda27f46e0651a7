"""The intermediate representation: values, primitives, and the builder that makes graphs of them."""
