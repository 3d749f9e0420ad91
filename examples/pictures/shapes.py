from PIL import Image, ImageDraw

SIDES = {"triangle": 3, "square": 4, "circle": 60}


def draw(row):
    """Give a row its picture. Every row has the same words, so only the picture tells."""
    image = Image.new("RGB", (128, 128), "white")
    circle = int(row["x"]), int(row["y"]), int(row["radius"])
    ImageDraw.Draw(image).regular_polygon(circle, SIDES[row["shape"]], fill=row["colour"])
    return {"prompt": "What colour is it?", "image": image}
