"""The implementations of the public methods: one for linear models, and one by refits."""
