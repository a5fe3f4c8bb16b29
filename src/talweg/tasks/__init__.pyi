from .loading import load_task as load_task
from .task import Task as Task
from .task import TaskSummary as TaskSummary
