"""What a meter shows while it runs: a line in the log, and the page on its port."""
