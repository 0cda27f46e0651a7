"""Turns a decoder with its cache as inputs and outputs into the graph that MNN's LLM engine runs."""
