"""Tables whose idle rows are brought up to date when they are next needed, so that a step costs only its rows.

A table has a `Ledger`. While rows are behind, that holds a `Debt`: a `Log` of the steps since all were current, and
for each row a stamp, its place in the log. A lookup makes its rows catch up, and any other read settles the whole debt.
"""
