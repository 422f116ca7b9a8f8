"""Starting and monitoring torchrun for a step: on this machine, over ssh, or as a Slurm job."""
