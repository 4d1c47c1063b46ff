"""Tables, plots and HTML pages, made from plain results."""
