"""Scripts that build test models, with inputs and expected outputs, in the model zoo's layout."""
