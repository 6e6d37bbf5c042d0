"""How the texts begin that a model writes for itself. Left alone, it would keep to a few kinds and a few subjects.

Each `{}` stands for a random word of its vocabulary.
"""

# The model finishes the user's turn.
QUESTIONS = (
    *("", "", "", "What", "What is {}", "What does {}", "Why", "Why is {}", "How", "How do I", "How does {}"),
    *("Who", "Who was the first", "Who wrote", "When did", "When was {}", "Where is {}", "Which {}", "Can you"),
    *("I need", "My {}", "Explain", "Explain {}", "Describe {}", "Compare {} and", "Tell me about {}"),
    *("Write", "Write a story about {}", "Write an email", "Write a letter to", "Write a poem about {}"),
    *("Write a blog post on {}", "Write an essay on {}", "Give me a list of", "Suggest", "Plan a"),
    *("Imagine that you are", "Pretend to be a {}", "Here is a riddle:", "If", "Suppose that"),
    *("Write a Python function", "Write a JavaScript", "Write a program that", "Write a SQL query", "Implement {}"),
    *("Fix the bug in this code:\n```", "What does this code do?\n```", "Return JSON"),
    *("Solve", "Calculate", "Find the", "What is the probability", "Prove that", "A shop sells", "There are 24"),
    *("{} has 3", "{} bought", "{} earns $", "A farmer has", "A train travels", "Each {} costs"),
)

# The model carries on with no chat template, and so writes like the texts that people paste into a prompt.
DOCUMENTS = (
    *("{}", "{}", "The {}", "{} is a", "{} was born in", "{} (born", "The history of {}", "{} is a town in"),
    *("In 1987, {}", "In March 2016, the {}", "The film {}", "The song {}", "The company {}", "The study of {}"),
    *("Officials said on Monday that", "Police in {}", "The government has", "Researchers have found that {}"),
    *("Breaking news: {}", "The team won", '"I never thought', "Last week, {}", "Dear {},", "Review: {}"),
)
FOREIGN_DOCUMENTS = (
    *("Die Regierung hat", "Am Montag wurde", "Nach dem", "Es ist", "Le gouvernement a", "Il y a", "Dans la ville"),
    *("El presidente dijo", "En la ciudad", "La storia della", "O governo", "Сегодня", "今天", "昨日は"),
)

# What is then asked about such a `text`. The model finishes the turn of those that do not end with it.
TASKS = (
    *("Summarize this article:\n{text}", "Summarize the following.\n\n{text}", "Give the main points:\n{text}"),
    *("Write a short summary: {text}", "Rewrite this more simply:\n{text}", "Correct any mistakes:\n{text}"),
    *("List the names and dates in this text as JSON:\n{text}", "Translate this into French:\n{text}"),
    *("{text}\n\nWho", "{text}\n\nWhen", "{text}\nWhat", "{text}\n\nQuestion: Why", "{text}\nWhere"),
    "Answer from this passage:\n{text}\n\nHow",
)
FOREIGN_TASKS = ("Translate this into English:\n{text}", "Translate to English: {text}", "What does this mean? {text}")
