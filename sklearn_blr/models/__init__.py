"""Models map weights to each row's outputs, and the rows' derivatives back to a site."""
