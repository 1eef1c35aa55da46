"""The benchmark. Start it with `benches/run`."""
