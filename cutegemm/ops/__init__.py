"""The public calls: their argument checks, their `torch.library` ops and their gradients."""
