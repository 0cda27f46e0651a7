"""The inputs of a verification: samples that the user gives, or generated ones."""
