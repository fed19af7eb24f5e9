"""The networks of a policy, and the scaling of their inputs and outputs."""
