"""From a decoder with its cache as inputs and outputs, to the graph that MNN's LLM engine runs."""
