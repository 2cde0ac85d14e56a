"""The task `vrnn`: one network and one set of scores, for piano rolls, arrays of sequences and images."""
