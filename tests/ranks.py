"""What the processes of a distributed test share."""

import os

from torch import distributed


def leave_process_group():
    """Ends this process. Gloo's threads abort it if they free a tensor while Python exits."""
    distributed.barrier()
    distributed.destroy_process_group()
    os._exit(0)
