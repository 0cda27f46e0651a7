"""Is put on an app's PYTHONPATH, so it holds no module but `sitecustomize`."""
