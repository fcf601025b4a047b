"""The data path of sync mode, and the averaging of gradients. May import `job` and `tensors`."""
