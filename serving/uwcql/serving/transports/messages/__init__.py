"""The messages of `policy.proto`, as bytes, to and from a session. Any transport that can carry bytes can use these."""
