"""What a call asks for, what the GPU offers, and the choice of a kernel."""
