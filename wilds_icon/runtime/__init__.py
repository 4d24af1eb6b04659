"""What every part needs of the machine: files, devices, processes, seeds, signals and logs."""
