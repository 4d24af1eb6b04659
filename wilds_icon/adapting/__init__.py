"""From two data sets and a starting model to a `Result`."""
