"""Sound files, labelled clips and TIMIT. `recurra.data.mfcc` turns a sound into frames."""
