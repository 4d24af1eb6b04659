"""What both loops need: the step, relabelling, the teacher stage, and the files of a run."""
