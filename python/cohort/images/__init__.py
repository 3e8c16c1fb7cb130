"""Images in prompts. A `picture` is one as a user gives it, `parts` puts those in messages, and
`tower` has them turned into placeholders and features."""
