"""The private parts that the integrations with Accelerate and Transformers share."""
