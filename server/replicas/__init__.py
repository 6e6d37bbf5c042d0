"""Several copies of one server on Ray Serve, behind one port. Only this folder imports Ray."""
