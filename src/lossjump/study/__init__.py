"""The runs, the verdict and the HTML report for a problem file supplied by the user."""
