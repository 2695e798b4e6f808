"""The implementation of `nccl_stub.lightgbm`. `training.train` gives the order of the steps."""
