def add_answer(row):
    return {"answer": row["prompt"][::-1]}
