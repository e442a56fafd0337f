"""Models turn a candidate and some rows into a site. They hold no fitted state."""
