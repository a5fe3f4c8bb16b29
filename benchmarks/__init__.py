"""talweg beside its peers. `make benchmark` runs them all."""
