"""The other sides of the benchmarks, each a program that `benchmarks.baselines` or `benchmarks.loss` starts."""
