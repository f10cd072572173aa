"""Users' own code: importing it, telling its versions apart, seeding it and saving its state."""
