"""Each module measures one group of figures, and can run alone."""
