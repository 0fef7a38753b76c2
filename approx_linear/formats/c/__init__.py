"""C models, which are tried in a child process before anything else uses them."""
