"""Tables whose idle rows are brought up to date when they are next needed, so that a step costs only its rows."""
