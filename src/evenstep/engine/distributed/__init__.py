"""The only place with collectives or branches by backend."""
