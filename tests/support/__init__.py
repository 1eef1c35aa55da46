"""The black-box harness: real services, the real binary, and PyTorch as the oracle."""
