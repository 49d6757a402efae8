"""Tables, HTML and plots."""
