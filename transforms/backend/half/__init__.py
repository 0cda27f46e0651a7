"""Makes a file accurate in half precision, by exact rescaling and by pinning tensors to float32."""
