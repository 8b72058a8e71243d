"""Where the twelve UCI sets come from. docs/reproduce.md credits their authors."""

from .downloads import Archive

_ARCHIVES = {
    "abalone": "1/abalone.zip",
    "air": "360/air+quality.zip",
    "appliances": "374/appliances+energy+prediction.zip",
    "concrete": "165/concrete+compressive+strength.zip",
    "electrical": "471/electrical+grid+stability+simulated+data.zip",
    "energy": "242/energy+efficiency.zip",
    "turbine": "551/gas+turbine+co+and+nox+emission+data+set.zip",
    "naval": "316/condition+based+maintenance+of+naval+propulsion+plants.zip",
    "parkinson": "301/parkinson+speech+dataset+with+multiple+types+of+sound+recordings.zip",
    "power": "849/power+consumption+of+tetouan+city.zip",
    "red_wine": "186/wine+quality.zip",
    "white_wine": "186/wine+quality.zip",
}

_CHECKSUMS = {
    "abalone": {
        "abalone.data": "de37cdcdcaaa50c309d514f248f7c2302a5f1f88c168905eba23fe2fbc78449f",
    },
    "air": {
        "AirQualityUCI.csv": "13277ae5d8581e80b7be09d47c7d3d06fe9b8e957078f2cf6e859f955e62f996",
    },
    "appliances": {
        "energydata_complete.csv": (
            "2820bf712ad0275cb18b85a05250926100d8e65ebb9f4d2d016ca91ea152a25d"
        ),
    },
    "concrete": {
        "Concrete_Data.xls": "710076c66b9ca3f8050e7942f3dcbdbe04013534daeb0077ffd3079a52d8e0c4",
    },
    "electrical": {
        "Data_for_UCI_named.csv": (
            "7afc3154fed9cd65258b3403b60381fe6b0d832bf817a1ea4866395d05a84a83"
        ),
    },
    "energy": {
        "ENB2012_data.xlsx": "0089fcffc1415e41e2ff63730cca5280efe54fc43d722dfde1b0aaa808e35dc4",
    },
    "turbine": {
        "gt_2011.csv": "d87ceef9aa59533cc7d924d10de241b1b06ecd11f9b26bab59191ea0f8a76b9a",
        "gt_2012.csv": "be54b9d0e1a7de40c55d32fa489e75de892b000c066b5a09f09a19124ee29100",
        "gt_2013.csv": "13c437bb440ec2045bd12057e6654c41dd4107a661eac16ba2e878e897a08f9e",
        "gt_2014.csv": "c2a03c92c9c3207aad0c6be7de8d9b5b4bfa4720ad0efb2c1f21b6cec4d3f3fa",
        "gt_2015.csv": "9b08f35fde0d4b138232a605db4093c2b8bf9d6757e6f1fbd9534ad616c13591",
    },
    "naval": {
        "data.txt": "de0ea69da1efaab8b9655ffed828547d10dd68c1fb8c6e0163e6a988def393a6",
    },
    "parkinson": {
        "train_data.txt": "eb1cec4315f2b35b89aed015ee867eefa60d7b71aa333fb694b377f54137b84c",
        "test_data.txt": "bd358e986f4fdef4d0d8486cce2c6a24157a1bcd27195de868a86a08f18db015",
    },
    "power": {
        "Tetuan City power consumption.csv": (
            "ca8b2f30cf07dd872cb7f2aa45dac110ee38dbe5fc5910a6ff4bcc530dae3a40"
        ),
    },
    "red_wine": {
        "winequality-red.csv": "4a402cf041b025d4566d954c3b9ba8635a3a8a01e039005d97d6a710278cf05e",
    },
    "white_wine": {
        "winequality-white.csv": "76c3f809815c17c07212622f776311faeb31e87610d52c26d87d6e361b169836",
    },
}

SOURCES = {
    name: Archive(
        f"uci/{name}", f"https://archive.ics.uci.edu/static/public/{archive}", _CHECKSUMS[name]
    )
    for name, archive in _ARCHIVES.items()
}
