"""The domains of the paper's classic data sets, and the names of their folders and lists."""

DOMAINS = {
    "OfficeHome": {"Ar": ["Art"], "Cl": ["Clipart"], "Pr": ["Product"], "Rw": ["Real_World"]},
    "Office31": {"A": ["amazon"], "D": ["dslr"], "W": ["webcam"]},
    "VisDA2017": {"Synthetic": ["train", "synthetic"], "Real": ["validation", "real"]},
}
