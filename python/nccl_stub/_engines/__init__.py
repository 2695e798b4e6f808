"""What `fit` and `predict` share on Dask, Ray and Spark. An adapter adds only how to place tasks and rows."""
