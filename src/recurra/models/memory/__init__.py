"""Memory networks: a query reads from embedded sentences by attention, in several hops."""
