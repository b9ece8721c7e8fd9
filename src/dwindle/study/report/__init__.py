"""From finished runs to numbers, figures and a page."""
