"""`monitor`: checks batches of new data, and keeps their history. docs/monitor.md is its guide.

`batches` reads what the user gives, `history` stores it, `watch` joins the two, and `views` writes
history.csv and the page. Start reading at watch.py.
"""
