"""The prompts, with what a right answer holds. A language model wrote and labelled them."""

from dataclasses import dataclass, field


def _object(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _tool(name, description, **properties):
    function = {"name": name, "description": description, "parameters": _object(**properties)}
    return {"type": "function", "function": function}


_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    _tool("get_weather", "Get the current weather in a city.", city=_TEXT),
    _tool("set_timer", "Start a timer.", minutes=_INTEGER),
    _tool(
        "set_light",
        "Switch the light of a room.",
        room={"type": "string", "enum": ["kitchen", "bedroom", "office"]},
        on={"type": "boolean"},
    ),
    _tool(
        "add_to_cart", "Add items to the shopping cart.", items={"type": "array", "items": _TEXT}
    ),
]
_STRICT = {"tools": [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]}
_REQUIRED = {"tool_choice": "required"}
_REPORT = {"name": "report", "schema": _object(city=_TEXT, celsius=_INTEGER)}
_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": _REPORT}}


@dataclass
class Case:
    """`expected` is a list of calls in any order, a JSON answer, or a word of a prose answer."""

    question: str
    expected: list | dict | str
    options: dict = field(default_factory=dict)
    history: list = field(default_factory=list)  # What follows the question.

    def request(self):
        messages = [{"role": "user", "content": self.question}, *self.history]
        return {"messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 120} | (
            self.options
        )


def weather(*cities):
    return [("get_weather", {"city": city}) for city in cities]


def timer(*minutes):
    return [("set_timer", {"minutes": each}) for each in minutes]


def light(room, on):
    return [("set_light", {"room": room, "on": on})]


def cart(*items):
    return [("add_to_cart", {"items": list(items)})]


def naming(name):
    return {"tool_choice": {"type": "function", "function": {"name": name}}}


def looked_up(city, result):
    function = {"name": "get_weather", "arguments": f'{{"city": "{city}"}}'}
    call = {"id": "call_1", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
    ]


CASES = {
    "one call": [
        Case("What is the weather in Lisbon?", weather("Lisbon")),
        Case("Is it raining in São Paulo right now?", weather("São Paulo")),
        Case("Set a timer for 12 minutes.", timer(12)),
        Case("Turn off the bedroom light.", light("bedroom", False)),
        Case("Add milk and eggs to my cart.", cart("milk", "eggs")),
    ],
    "parallel calls": [
        Case("What is the weather in Oslo and in Cairo?", weather("Oslo", "Cairo")),
        Case("Get the weather for Rome, Lima and Seoul.", weather("Rome", "Lima", "Seoul")),
        Case("Start two timers: one for 5 minutes, one for 20.", timer(5, 20)),
        Case(
            "Turn on the office light and set a timer for 30 minutes.",
            light("office", True) + timer(30),
        ),
    ],
    "no call": [
        Case("What is the capital of France?", "Paris"),
        Case("How many days does a week have? Answer with a digit.", "7"),
        Case("Translate 'thank you' into Spanish.", "gracias"),
        Case("Which country is Madrid in?", "Spain", {"tool_choice": "none"}),
    ],
    "after a result": [
        Case("How warm is it in Oslo?", "14", history=looked_up("Oslo", '{"celsius": 14}')),
        Case("What is the sky like in Quito?", "fog", history=looked_up("Quito", "Dense fog.")),
        Case("How warm is it in Riga?", "27", history=looked_up("Riga", "27 C, sunny")),
        Case(
            "Get the weather in Bern. If it is raining, set a timer for 10 minutes.",
            timer(10),
            history=looked_up("Bern", "It is raining."),
        ),
    ],
    "required": [
        Case("What is the weather in Dublin?", weather("Dublin"), _REQUIRED),
        Case("It is too dark in the kitchen.", light("kitchen", True), _REQUIRED),
        Case("We have run out of butter.", cart("butter"), _REQUIRED),
        Case("The pasta needs 9 minutes.", timer(9), _REQUIRED),
    ],
    "required, parallel": [
        Case("What is the weather in Paris and in Tokyo?", weather("Paris", "Tokyo"), _REQUIRED),
        Case("Weather for Kyiv, Accra and Hanoi.", weather("Kyiv", "Accra", "Hanoi"), _REQUIRED),
        Case("Set a 3 minute timer and a 45 minute timer.", timer(3, 45), _REQUIRED),
        Case(
            "Turn off the kitchen light, and get the weather in Porto.",
            light("kitchen", False) + weather("Porto"),
            _REQUIRED,
        ),
    ],
    "named": [
        Case("What is the weather in Vienna?", weather("Vienna"), naming("get_weather")),
        Case("Tell me about Nairobi.", weather("Nairobi"), naming("get_weather")),
        Case("How many minutes are in an hour?", timer(60), naming("set_timer")),
        Case("I like apples.", cart("apples"), naming("add_to_cart")),
        Case("Get the weather in Oslo, and start a 7 minute timer.", timer(7), naming("set_timer")),
    ],
    "strict": [
        Case("Set a timer for a quarter of an hour.", timer(15), _STRICT),
        Case("Switch on the light in the study, where I work.", light("office", True), _STRICT),
        Case("Turn off the light in the master bedroom.", light("bedroom", False), _STRICT),
        Case("Put bread in the cart.", cart("bread"), _STRICT),
        Case("Weather in Graz and in Turin, in Fahrenheit.", weather("Graz", "Turin"), _STRICT),
    ],
    "tools and a schema": [
        Case("What is the weather in Athens?", weather("Athens"), _SCHEMA),
        Case("How warm is it in Perth and in Doha?", weather("Perth", "Doha"), _SCHEMA),
        Case(
            "What is the weather in Athens?",
            {"city": "Athens", "celsius": 31},
            _SCHEMA,
            looked_up("Athens", '{"celsius": 31}'),
        ),
        Case(
            "How cold is it in Nuuk?",
            {"city": "Nuuk", "celsius": -8},
            _SCHEMA,
            looked_up("Nuuk", "It is -8 degrees Celsius."),
        ),
        Case(
            "My thermometer in Bonn shows 19 Celsius. Write that down, and use no tool.",
            {"city": "Bonn", "celsius": 19},
            _SCHEMA,
        ),
    ],
}
