"""Makes a model hold in half precision, by running the user's samples on the simulation of the ARM backend."""
