"""Ways to do the same computation sooner. Each is tested against the plain one."""
