"""The HTML report about finished runs.

`runs` reads the runs and works out their figures, `figures` draws the pictures, and `page` fills in
the templates, which hold the words. Start reading at report.html.
"""
