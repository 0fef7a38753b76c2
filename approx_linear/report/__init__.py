"""Tables, figures and the HTML page, made from plain records."""
